"""Chat templates, tool syntaxes and grammars: text in, text out."""
