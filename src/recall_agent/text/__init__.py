"""Pure text functions: terms, chunks, token counts, dates and formatting."""
