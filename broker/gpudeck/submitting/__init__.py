"""What the command line and the form share: from typed text to a request, and back."""
