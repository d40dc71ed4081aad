"""Judge a student's generated answers. `eval --generate` and training share this code, and generate in their own ways.

prompts.py     reads the prompts, with the teacher's and the gold answers, from files or from a cache
overlap.py     recognises a judged prompt in the training data, whatever its letter case and spacing
replies.py     turns prompts into a model's token ids, and its token ids into replies
marking.py     the rules for comparing answers, and the user's scorer
figures.py     means with standard errors, paired comparisons, and the disagreements
in_training.py has the model in training answer, on all ranks
"""
