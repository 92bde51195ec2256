"""Prepares the docstrings for the reference."""

import re

import griffe

EXAMPLE = re.compile(r"^>>> .*", re.MULTILINE | re.DOTALL)  # it ends its docstring


class Docstrings(griffe.Extension):
    def on_object(self, *, obj, **_):
        if obj.is_class and "__doc__" in obj.members:  # the estimators put theirs together
            text = griffe.dynamic_import(obj.path).__doc__
            obj.docstring = griffe.Docstring(text, parent=obj, parser="google")
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
