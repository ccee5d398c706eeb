"""How results look: each view is a MIME bundle, with HTML and plain text."""
