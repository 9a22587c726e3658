"""A project with django-tenants. This is its shared app; ``tests.workers.project`` is that of each tenant."""
