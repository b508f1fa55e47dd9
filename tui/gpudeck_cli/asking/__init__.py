"""From the flags of submit, edit and rerun to the fields of a request, and the answer back."""
