# Traefik asks Dripgate (8081) about each request, then forwards it to the app (3000).
# This is dynamic configuration, for the file provider:
#
#   traefik --entrypoints.web.address=:8080 --providers.file.filename=traefik-dynamic.yml

http:
  routers:
    app:
      rule: PathPrefix(`/`)
      middlewares: [unforged, dripgate]
      service: app

  middlewares:
    # With these a client could have the app serve another host or path than the one charged.
    unforged:
      headers:
        customRequestHeaders:
          Forwarded: ""
          X-Original-URI: ""
          X-Original-URL: ""
          X-Rewrite-URL: ""

    # With a control token, put a `headers` middleware before this one that sets Dripgate-Token,
    # and one after it that sets it to "", so that the app never sees it.
    dripgate:
      forwardAuth:
        address: http://127.0.0.1:8081/v1/forward-auth
        # These reach the app. Traefik shows them to the client only on a refusal.
        authResponseHeaders: [RateLimit, RateLimit-Policy]

  services:
    app:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
