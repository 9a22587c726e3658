from django.db import models


class Product(models.Model):
    name = models.CharField(max_length=100, unique=True)
    price = models.DecimalField(max_digits=8, decimal_places=2)
    stock = models.PositiveIntegerField()

    def __str__(self) -> str:
        return self.name


class Order(models.Model):
    class Status(models.TextChoices):
        RESERVED = "reserved"
        REJECTED = "rejected"
        DECLINED = "declined"
        CANCELED = "canceled"
        PAID = "paid"
        SHIPPED = "shipped"
        STUCK = "stuck"

    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.PositiveIntegerField()
    total = models.DecimalField(max_digits=10, decimal_places=2)
    status = models.CharField(max_length=16, choices=Status.choices, default=Status.RESERVED)
    # Chosen before the checkout starts, so that its runs can be labeled with it
    reference = models.CharField(max_length=32, blank=True)
    # The checkout that placed it
    run_id = models.CharField(max_length=255, db_index=True)
    tracking = models.CharField(max_length=32, blank=True)

    class Meta:
        permissions = [("review_order", "Can approve or reject a large order")]

    def __str__(self) -> str:
        return f"Order {self.reference or self.pk}"


class ChargeAttempt(models.Model):
    """The pretend payment provider's own log, from which the demo measures how many charges overlap."""

    idempotency_key = models.CharField(max_length=64, db_index=True)
    order = models.ForeignKey(Order, models.CASCADE)
    outcome = models.CharField(max_length=16)
    started_at = models.DateTimeField()
    ended_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"{self.order}: {self.outcome}"


class Customer(models.Model):
    country = models.CharField(max_length=2, blank=True)

    def __str__(self) -> str:
        return f"Customer {self.pk}"
