# The hooks use the tools that `make install` has put in .venv, so they have the same versions as `make lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: imports
        name: imports point down
        entry: .venv/bin/lint-imports --no-logo
        language: system
        files: ^(elf/|pyproject.toml)
        pass_filenames: false
