"""What `./dev bench` runs. __main__.py lists the tables.

peers/ times flatgrad beside other engines, costs/ times it alone, and accuracy/ holds its answers
against others'. They stand on common/. programs/ is for what the command cannot show.
"""
