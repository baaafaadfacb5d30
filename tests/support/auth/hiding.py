"""Airflow's simple auth manager has roles, but no rights per DAG. This one shows `outsider` a single DAG."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class HidingAuthManager(SimpleAuthManager):
    def is_authorized_dag(self, *, user, details=None, **request):
        hidden = user.get_name() == "outsider" and getattr(details, "id", None) not in (None, "RollbackModelOperator")
        return not hidden and super().is_authorized_dag(user=user, details=details, **request)
