"""The records: written from reports, and read by the admin, replay and export."""
