"""fusion.unpad: a padded batch runs as one row, and the records of a row do not see each other."""
