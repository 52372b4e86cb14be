kind: text
path: null  # a text, JSON, CSV, TSV or parquet file, or a folder of them
val_path: null
field: null  # the column with the text, prompt, chat or image; null looks for the usual names
target_field: null  # the column with the answer
label_field: null  # the column with the class
image_field: null  # the column with the images of a chat; null looks for the usual names
image_folder: null  # where relative paths of images start; null is beside the records, or the current folder
max_image_pixels: null  # larger images of chats are shrunk to this many pixels
context_fields: []  # further columns to show to the model
ignore_fields: []  # columns to leave out with no warning
preferred: false  # true trains on the good answers of preference data
turns: all  # the answers of a chat to learn: all, last, or each in a sample of its own
pack: false  # true fills rows of seq_len with whole records; batch_size then counts rows
streaming: false  # true reads and tokenizes while training
shuffle_buffer: 10000  # records that a stream shuffles together
mix: []  # in place of path: sources to sample by weight, as in [{path:a.txt,weight:3},{path:b.jsonl}]
template: null  # a Jinja file or a model's name; null is the tokenizer's chat template
val_fraction: 0.05  # held out when there is no validation set
encoding: null  # null reads UTF-8, and UTF-16 or UTF-32 with a byte order mark
workers: null  # loader processes; null is 2 on a GPU and 0 on a CPU
