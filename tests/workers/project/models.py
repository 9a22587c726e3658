from django.db import models


class Write(models.Model):
    """What an atomic step leaves behind. Nothing is unique, so a doubled write shows."""

    id = models.AutoField(primary_key=True)
    run_id = models.CharField(max_length=255)
    step = models.CharField(max_length=32, default="")

    class Meta:
        app_label = "project"

    def __str__(self):
        return f"{self.run_id}: {self.step}"
