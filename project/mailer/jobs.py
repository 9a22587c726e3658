"""A reusable app with no URLs: to be in INSTALLED_APPS is all that its job needs."""

from django.core.mail import send_mail

from workflow_app import Backoff, FlowControl, job


@job(retries=8, retry_on=OSError, retry_delay=Backoff("10s"), flow_control=FlowControl("mail-server", rate=5))
def send(to: str, subject: str, body: str = "") -> int:
    return send_mail(subject, body, None, [to])
