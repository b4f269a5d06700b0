"""The server side of the studio (the dashboard's Plan view), and the planner's HTTP API.

The browser side is `dashboards/studio.js`. In this package, `config` holds only the settings that the user gave, and
`resolved` is the same configuration with every default filled in.
"""
