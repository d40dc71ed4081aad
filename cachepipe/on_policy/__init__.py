"""On-policy distillation: the student trains on its own replies, as a teacher scores them.

rounds.py          `cachepipe rounds`: checks the models and the prompts, and makes the training job
prompts.py         the checked inputs, and the order of the rows
loader.py          samples each round's documents when the loop asks for them
scoring.py         a teacher, and the scratch cache that holds its targets
student_engine.py  the student's copy in vLLM, and its updates
"""
