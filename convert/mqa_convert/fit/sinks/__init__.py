"""The attention sink: a very large hidden state on a text's first token, which idle heads attend to.

A model that loses it for some first token collapses on every text that starts with that token.
"""
