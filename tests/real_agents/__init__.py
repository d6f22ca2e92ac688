"""Tests of real agents against a scripted model. See README.md."""
