"""From text to tokens and labels. Nothing here touches a file or the cache."""
