"""From files of rows to tokens and loss masks."""
