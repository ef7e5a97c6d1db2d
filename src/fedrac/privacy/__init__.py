"""Secure aggregation and differential privacy.

`protection.py` chooses a run's mode. Secure aggregation has its coordinator's half in `secure.py`
and its client's half in `masking.py`. Differential privacy is in `differential.py`.
"""
