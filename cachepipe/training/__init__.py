"""The training loop and its parts. They know the trained model only as an `Objective`. Start at `trainer.py`.

trainer.py       the loop
job.py           the set-up that all training commands share, and the job that they hand to the loop
objective.py     what the loop needs from a model: its loss, its export and its costs
optimizer.py     AdamW and the learning-rate schedule; muon.py can take over the blocks' matrices
evaluation.py    held-out evaluation; worst.py keeps the documents with the highest loss
distributed.py   starts the ranks; parallel.py applies DDP or FSDP, and watchdog.py ends a job that hangs
data/            from caches to micro-batches
planning/        default sizes, memory estimates and the dry run
run_folder/      the run's record, checkpoints, metrics and saved models
"""
