"""`cachepipe eval`: measure students against a cache or a live teacher, and drafts against a cache.

evaluate.py           the command, which scores one student at a time
documents.py          the cache and the documents to measure on
answering.py          `--generate`: the students answer, and `student/answers/` judges them
statistics.py         metrics with standard errors, differences between students, and the groups of `--by`
live_teacher.py       the teacher of `--teacher`
drafts.py             the command for drafts; draft_statistics.py has their metrics
"""
