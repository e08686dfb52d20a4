"""This package plays policies in Gymnasium, which is imported only once a simulator is asked for."""
