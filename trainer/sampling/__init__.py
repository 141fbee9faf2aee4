"""The one sampler, and all that sample.py does with it. Start at driver.py."""
