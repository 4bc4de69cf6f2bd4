"""Use a trained VQGAN and GPT: token shards, completions, samples and likelihoods."""
