"""The Celery application, with one configuration for producers and workers."""

from queue import Empty
from typing import Any

from celery import Celery
from kombu.transport import sqlalchemy as sql_transport

from cinevox_services.schemas.enums import Queue
from cinevox_services.settings import Settings

TASK_NAME = "cinevox.run"
_PENDING_MESSAGE_QUERY = "SELECT 1 FROM kombu_message WHERE visible = true LIMIT 1"


class _SqlChannel(sql_transport.Channel):
    """Skips kombu's write transaction when no message is pending, to reduce idle CPU use."""

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        with self.session.bind.connect() as connection:
            if not connection.exec_driver_sql(_PENDING_MESSAGE_QUERY).first():
                raise Empty
        return super()._get(queue)  # type: ignore[no-untyped-call]


def create_celery_app(settings: Settings) -> Celery:
    # As a transport option, this would be forwarded to SQLAlchemy, which rejects it.
    sql_transport.Transport.polling_interval = 0.05
    sql_transport.Transport.Channel = _SqlChannel
    app = Celery("cinevox", broker=settings.broker_url, set_as_current=False)
    app.conf.update(
        task_queues={queue.value: {"routing_key": queue.value} for queue in Queue},
        task_default_queue=Queue.COMPUTE.value,
        task_ignore_result=True,
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_redirect_stdouts=False,
        worker_hijack_root_logger=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
    )
    if settings.broker_url.startswith("redis"):
        app.conf.broker_transport_options = {"socket_connect_timeout": 2, "socket_timeout": 5}
    return app
