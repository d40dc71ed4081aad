"""Stage two for a student language model. Start at `train.py`.

train.py           `cachepipe train`: checks the student against its caches, and makes the training job
build.py           loads the student, and applies layer surgery, quantisation and LoRA
calibration.py     measures the stored scales of quantised activations
loss_spec.py       works out the loss on each cache, and refuses a loss that the targets do not support
objective.py       the distillation loss, the held-out metrics and the costs, as an `Objective`
metrics.py         turns sums over tokens into the reported metrics
clusters.py        groups related documents, for standard errors
answers/           judges generated answers, in training and for `eval --generate`
guesses.py         decodes the worst held-out documents for the reports
tokenizer.py       checks that a model has the cache's token ids
chat.py            gives the student the chat template and the stop tokens that it learns
export.py          writes and checks the trained model; provenance.py records where it came from
cache_trainer.py   the same loss in a `transformers.Trainer`, with lm_head_loss.py
"""
