"""Adapters for other people's engines. They use the public interface only, and nothing else imports them."""
