"""The engine over HTTP: webhook URLs, and the part of QStash's API that workflows use."""
