# A text classifier, from a table with a column of texts and a column of labels.
#
#   optforge --config-name finetune_classifier data.path=reviews.csv model.classes=3
defaults:
  - config
  - override /model: hf
  - override /data: text
  - _self_

model:
  name: distilbert/distilbert-base-uncased
  classes: 2

batch_size: 32

early_stop:
  patience: 3
  metric: val_accuracy

save:
  dir: classifier
