"""A MkDocs hook: the site's first page is the README."""

from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    readme = (Path(config.docs_dir).parent / "README.md").read_text()
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    return files
