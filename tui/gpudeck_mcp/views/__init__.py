"""The broker's answers, cut down to what a model acts on."""
