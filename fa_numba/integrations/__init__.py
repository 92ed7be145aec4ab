"""Attention inside other libraries. Each module imports its library, and nothing else imports these modules."""
