"""Feature spaces from the models of Hugging Face repositories."""
