from django.contrib.auth.models import AbstractBaseUser, PermissionsMixin
from django.db import models


class Member(AbstractBaseUser, PermissionsMixin):
    """A user with neither a username nor an integer key."""

    email = models.EmailField(primary_key=True)

    USERNAME_FIELD = "email"
    is_staff = True
