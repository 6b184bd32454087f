"""The report of one or more runs: one HTML page that needs no network, drawn without a plotting library.

Such a library takes most of a second to import, which every run would pay at its end, and draws for one size and theme.
"""
