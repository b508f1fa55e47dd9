"""Memory as the API shows it.

Views are plain dicts with the fields of the wire models, since building a model costs ten times
as much as encoding one. The tests check each view against its model.
"""
