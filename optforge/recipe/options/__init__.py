"""One file for each group of a recipe, with all that can be known of the group without torch.

option.py has their base class. The code that applies a group to a model is in techniques/ and parallel/.
"""
