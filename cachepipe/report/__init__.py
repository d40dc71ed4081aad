"""Show caches, runs and evaluations to people, mostly as self-contained HTML pages.

inspection.py   `cachepipe inspect`; cache_page.py is its page, and preview.py decodes a document for it
run_page.py     a run's `report.html`
eval_page.py    the page of `eval --html`; comparison.py has the tables that it shares with the terminal
drafts.py       the tables and sentences about drafts, on both of those pages and in the terminal
worst.py        the documents with the highest loss, on both of those pages
page.py         HTML elements; charts.py draws SVG charts
"""
