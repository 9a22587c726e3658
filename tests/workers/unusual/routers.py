class Router:
    """Gives the app a database of its own, and sends its reads to a replica that never catches up."""

    def db_for_read(self, model, **hints):
        return "replica" if model._meta.app_label == "workflow_app" else None

    def allow_migrate(self, db, app_label, **hints):
        return db == ("workflows" if app_label == "workflow_app" else "default")
