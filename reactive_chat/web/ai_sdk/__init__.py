"""The UI message protocol of the Vercel AI SDK."""
