"""Decides claims about sums of trees exactly, by branch and bound over sets of leaves."""
