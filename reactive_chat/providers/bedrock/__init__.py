"""Amazon Bedrock's ConverseStream protocol."""
