"""The command line, which only parses and prints. No other package prints results or exits.

    commands.py   each command's help, and its call
    parsing.py    makes the flags from a function's keywords
    terminal.py   formats each result; drafts.py those about drafts
    main.py       the entry point, which turns errors into exit codes

Nothing that it imports at start-up loads torch or pydantic, so `--help` is fast.
"""
