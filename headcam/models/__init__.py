"""Networks and model services that several parts of headcam use."""
