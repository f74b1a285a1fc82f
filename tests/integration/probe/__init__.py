"""Tests of `postfix-idmx probe`, and the receiver with chosen faults that they use."""
