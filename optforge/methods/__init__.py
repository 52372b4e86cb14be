"""What is learned from a record: one file for each option of the config group `method`.

To add the method NAME, write two files. There is no registry to edit.

- optforge/methods/NAME.py has a subclass of `method.Method`, and sets `METHOD` to that class. sft.py is the example.
- conf/method/NAME.yaml has `kind: NAME`, and a default for each field of the class.

dpo.py is the example of a method with a reference model. A subfolder holds what several methods share.

A method that lives outside optforge is named by `method=custom method._target_=my_module.MyMethod`.
"""
