"""The form that submits, reruns and edits a job."""
