kind: text
path: null  # a text file, a JSON Lines file or a folder of them
val_path: null
field: null  # the column with the text, prompt, chat or image; null looks for the usual names
target_field: null  # the column with the answer
label_field: null  # the column with the class
template: null  # a Jinja file or a model's name; null is the tokenizer's chat template
val_fraction: 0.05  # held out when there is no validation set
encoding: null  # null reads UTF-8, and UTF-16 or UTF-32 with a byte order mark
workers: null  # loader processes; null is 2 on a GPU and 0 on a CPU
