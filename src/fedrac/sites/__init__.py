"""Real sites, which keep their environments and reach the coordinator over HTTPS.

    GET  /terms            the site's number, the run's settings and its identity
    POST /join             its spaces in, a session out; the newest session is the site
    GET  /task             a long poll for a task with its ticket or, at the end, the policy
    GET  /task/best        at the end: the networks behind the best policy, if there is one
    POST /report/TICKET    the task's report. It is answered as /task is, unless the site is leaving
    POST /alive            a heartbeat, held open until the next is due
    POST /alive/stepping   the same, from a site whose environment has stepped since the last
    POST /away             the site is stopping
    POST /leave            the policy has arrived

Every request carries the site's token and the protocol's version. A site that says which round's
networks it has, in `fedrac-has`, is sent newer ones while it has no task.
"""
