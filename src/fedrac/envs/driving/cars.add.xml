<additional>
    <!-- Driving sets the top speeds, and the learning car's acceleration and braking. -->
    <vType id="learner" carFollowModel="Krauss" sigma="0" speedDev="0" length="5" minGap="2.5"/>
    <vType id="traffic" carFollowModel="IDM" length="5" minGap="2.5"/>
</additional>
