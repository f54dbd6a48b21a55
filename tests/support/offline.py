"""Environment variables that keep the vendors' SDKs away from metadata servers and cloud services."""

from pathlib import Path

OFFLINE_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    # Google's credential lookup ends at this file, which holds no credential.
    "GOOGLE_APPLICATION_CREDENTIALS": str(Path(__file__).with_name("google_credentials.json")),
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "NO_GCE_CHECK": "true",
    "OLLAMA_NO_CLOUD": "1",
}
