# The linters of .ci/run, from the project's own .venv: pyproject.toml alone names their versions and settings.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
        require_serial: true
      # These two read the whole project, since a change in one file can break another.
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: .venv/bin/lint-imports
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
